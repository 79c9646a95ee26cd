seeds: [0, 1, 2]
draws: 100
ablation_episodes: 400
training:
  episodes: 1000
