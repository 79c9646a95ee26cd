# Table I, with its 8,000 episodes. The defaults of fim.System and fim.Training are this profile.
cost: about 2 hours on 2 cores
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,
        15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29]
draws: 500
ablation_episodes: 4000
ablation_seeds: 10
