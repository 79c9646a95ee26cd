# Table I, with its 8,000 episodes. The defaults of fim.System and fim.Training are this profile.
cost: about 70 minutes on 2 cores
seeds: [0, 1, 2, 3, 4]
draws: 500
ablation_episodes: 8000
