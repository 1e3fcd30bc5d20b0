"""Users' tables: read as they were saved, or refused with the file, row and column."""
