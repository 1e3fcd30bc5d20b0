import mpfl

game = mpfl.games.load("examples/market/market.toml").game
mpfl.save_result(mpfl.solve(game), "saved")

dearer = mpfl.games.load("examples/market/market.toml", reference_price=8.5).game
result = mpfl.solve(dearer, start=mpfl.load_result("saved", like=dearer))
