"""The mpfl command."""
