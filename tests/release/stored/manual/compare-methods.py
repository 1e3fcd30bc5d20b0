import mpfl

game = mpfl.games.quadratic()
methods = [
    mpfl.pearl_svrg("theory", local_steps=20, batch_size=10),
    mpfl.c_pearl_svrg("theory", local_steps=20, batch_size=10, compressor=mpfl.RandK(5)),
]
runs = mpfl.sweep(game, methods, step_sizes=[1e-2, 1e-3], seeds=2, max_bits=4e6)
print(runs)

ax = mpfl.plots.convergence(runs, x="bits", y="error")
ax.set_title("The quadratic game")
mpfl.plots.save(ax, "by-bits.pdf")
