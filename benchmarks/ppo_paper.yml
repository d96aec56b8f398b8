# The MuJoCo settings of Schulman et al. (2017). results.py adds each surrogate's own arguments.

default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 4
  n_steps: 512
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: !!float 3e-4
  n_epochs: 10
  batch_size: 64
  gamma: 0.99
  gae_lambda: 0.95
  max_grad_norm: .inf
  autoscale: false
