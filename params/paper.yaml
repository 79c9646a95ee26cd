seeds: [0, 1, 2, 3, 4]
draws: 500
