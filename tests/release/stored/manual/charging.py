import mpfl

fleet = mpfl.games.load(
    "charging",
    vehicles={"vehicle": ["van", "car"], "arrival": [17, 20], "departure": [6, 7], "energy": [40, 25], "rate": [11, 7]},
    base_load={"hour": range(24), "load": [20] * 7 + [35] * 17},
    price_slope=0.004,
    wear=0.01,
)
print(fleet.summarize(mpfl.solve(fleet.game)).values["peak_load"])
