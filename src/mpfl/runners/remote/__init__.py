"""The requests and replies between a coordinator and sites in other processes, whatever carries them."""
