"""Where the players of a solve run."""
