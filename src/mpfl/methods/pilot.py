class Pilot:
    pass


class Trouble:
    DIVERGED = 1
    INFEASIBLE = 2
    STALLED = 3
