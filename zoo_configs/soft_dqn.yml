# SoftDQN. A key that is left out takes the default of the class.
# A block whose learning rate is for the env's own units turns autoscale off.

default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# After rl-zoo's settings for DQN. Its scores are unmeasured. The buffer takes 6 GB when it is full.
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  prior: uniform
  temperature: 0.003
  buffer_size: 100000
  learning_starts: 100000
  learning_rate: !!float 1e-4
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  target_update_interval: 1000
  exploration_final_eps: 0.01
  exploration_fraction: 0.1

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e4

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 4
  temperature: 0.003
  prior: uniform
  munchausen: 0.9
  prioritized_replay: true
  normalize: {norm_obs: true, norm_reward: false}
  n_steps: 4
  gamma: 0.97
  batch_size: 128
  train_freq: 4
  gradient_steps: 8
  target_update_interval: 32
  learning_rate: lin_3e-3
  exploration_fraction: 0.1
  exploration_final_eps: 0.0
  policy_kwargs: "dict(net_arch=[128, 128, 128])"
  autoscale: false

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

# One step's action changes the return by little. Munchausen's term widens those gaps tenfold.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 4
  temperature: 0.02
  prior: uniform
  munchausen: 0.9
  double_q: true
  n_steps: 8
  gamma: 0.99
  batch_size: 128
  train_freq: 4
  gradient_steps: 8
  target_update_interval: 32
  learning_rate: lin_2e-3
  exploration_fraction: 0.1
  exploration_final_eps: 0.02
  policy_kwargs: "dict(net_arch=[128, 128])"
  autoscale: false

Taxi-v4:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  env_wrapper: sb3_softrl.envs.InfoActionMask
