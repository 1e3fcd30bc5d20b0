from . import games as games
from .errors import InputError as InputError
