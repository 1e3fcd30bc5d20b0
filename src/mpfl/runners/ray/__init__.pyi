from .runner import RayRunner as RayRunner
