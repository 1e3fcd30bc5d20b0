"""The experiments of Balani, Yoon and Loizou (arXiv:2611.08686), and whether their claims hold."""

from mpfl.research.paper.claims import Claim
from mpfl.research.paper.reproduction import FIGURES, reproduce

__all__ = ["FIGURES", "Claim", "reproduce"]
