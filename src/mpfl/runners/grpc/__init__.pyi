from .authority import Authority as Authority
from .coordinator import serve as serve
from .hub import PlayerMissing as PlayerMissing
from .identity import request_certificate as request_certificate
from .member import Outcome as Outcome
from .member import join as join
from .rehearsal import GrpcRunner as GrpcRunner
