# Every notebook from nothing, with real updates. Its numbers mean nothing.
cost: about 2 minutes on 2 cores
seeds: [0, 1]
draws: 4
one_core_per_notebook: true
ablation_episodes: 4
training:
  episodes: 6
  steps_per_episode: 3
  updates_per_episode: 2
  hidden: [16, 16]
  scores: 2
  score_draws: 2
