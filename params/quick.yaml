# Everything at small scale: enough to see each effect, too little for a verdict.
cost: an estimated 25 minutes on 2 cores
seeds: [0, 1, 2]
draws: 50
ablation_episodes: 300
one_core_per_notebook: true
training:
  episodes: 1500
