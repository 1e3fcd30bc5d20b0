import mpfl

parts = mpfl.games.split("examples/market/market.toml", "parties")
roster = mpfl.games.load_roster(parts.coordinator)
player = mpfl.games.load_player(parts.players["company-1"], "company-1")
