# Every notebook from nothing, with real updates. Its numbers mean nothing.
cost: about 4 minutes on 2 cores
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
notebooks:
  2_hardware:
    {losses_db: [20, 25], spans: [0, 0.25], elements: [4, 16], shapes: [[1, 1], [2, 1]],
     group_sizes: [1, 2], most_cases: 2}
  3_power: {budgets_dbm: [0, 5], static_factors: [0.01, 0.2]}
  4_access: {rates: [0], loads: [10]}
  6_morphing:
    {geometries: 2, fades: 3, slot_count: 2, steps: [0, 0.2], correlations: [0, 0.9], draws: 2,
     path_counts: [2], effort: 0.01, most_problems: 2}
  5_unseen_channels: {most_sizes: 1}
  unfolded: {most_cases: 2}
  1_rate_splitting: {angles_deg: [20]}
  2_active_ris: {max_gains_db: [30]}
  3_secrecy: {budgets_dbm: [20]}
  4_meta_td3: {blocklengths: [64]}
  5_sensing: {targets_w: [1]}
