default:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 2e4
  n_steps: 1024
  beta: 0.5
