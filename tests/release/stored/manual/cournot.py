import mpfl

for elasticity in (0.3, 0.6):
    market = mpfl.games.load("examples/market/market.toml", elasticity=elasticity)
    summary = market.summarize(mpfl.solve(market.game)).values
    print(f"elasticity {elasticity}: mark-up {summary['mean_markup']:.0%}")
