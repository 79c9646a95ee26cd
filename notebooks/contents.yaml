# What `make figures` runs, and the order of the report. Notebooks of your own come last.
title: "Energy efficiency with a flexible metasurface and a meta-learning agent: a replication"
order:
  - paper/summary.ipynb
  - paper
  - ablations
  - paper/departures_and_limits.ipynb
  - studies
  - extend
  - explore
left_out: [benchmark, template]
# These compute live, and training differs between processors. So under the paper profile
# `make figures` takes their stored outputs, until their code, common/ or the profile is edited.
lessons:
  - 00_start_here.ipynb
  - course/1_system_model.ipynb
  - course/2_one_user_a_subcarrier.ipynb
  - course/3_reward_and_aiw.ipynb
  - course/4_sac_and_meta_critic.ipynb
  - explore/fim_morphing.ipynb
  - explore/ris_splitting.ipynb
  - explore/runs.ipynb
  - explore/your_agent.ipynb
  - explore/your_channels.ipynb
  - explore/your_method.ipynb
  - extend/1_rate_splitting.ipynb
  - extend/2_active_ris.ipynb
  - extend/3_secrecy.ipynb
  - extend/4_meta_td3.ipynb
  - extend/5_sensing.ipynb
