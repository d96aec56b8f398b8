# KLPPO. A key that is left out takes the default of the class.
# A block whose learning rate is for the env's own units turns autoscale off.

default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# After rl-zoo's settings for PPO. Its scores are unmeasured.
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
  gae_lambda: 0.95
  kl_target: 0.01

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

# With ReLU, the policy often narrows before it has once reached the goal.
Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 32
  normalize: {norm_obs: true, norm_reward: false}
  n_steps: 128
  batch_size: 512
  n_epochs: 6
  gae_lambda: 0.8
  ent_coef: lin_0.02
  learning_rate: lin_3e-3
  kl_target: 0.02
  policy_kwargs: "dict(net_arch=[128, 128])"
  autoscale: false

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  normalize: true
  n_steps: 64
  batch_size: 256
  n_epochs: 6
  gae_lambda: 0.98
  learning_rate: lin_2e-3
  kl_target: 0.01
  autoscale: false

# The policy hovers for a long while before it learns to stop its engines, and longer with gamma nearer 1.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  n_steps: 128
  batch_size: 256
  n_epochs: 5
  learning_rate: lin_2e-3
  gamma: 0.997
  gae_lambda: 0.95
  kl_target: 0.02
  policy_kwargs: "dict(activation_fn=nn.ReLU)"
  autoscale: false

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

# These two hide the velocities, so they need memory. The settings are those of rl-zoo's ppo_lstm.
CartPoleNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e5
  n_envs: 8
  normalize: true
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_0.001
  clip_range: lin_0.2
  policy_kwargs: "dict(ortho_init=False, activation_fn=nn.ReLU, lstm_hidden_size=64, net_arch=[64])"
  kl_target: 0.01
  autoscale: false

PendulumNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e5
  n_envs: 4
  normalize: true
  n_steps: 1024
  batch_size: 128
  gamma: 0.9
  learning_rate: !!float 1e-3
  clip_range: 0.2
  # Clipping alone: 25 updates of the default KL are too few to learn the swing.
  kl_coef: 0
  kl_target: null
  use_sde: true
  sde_sample_freq: 4
  policy_kwargs: "dict(ortho_init=False, activation_fn=nn.ReLU, lstm_hidden_size=64, net_arch=[64])"
  gae_lambda: 0.95
  autoscale: false

# At gamma 0.99 most seeds learn to sprint and fall.
Hopper-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  gamma: 0.995

Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  normalize: true
  n_steps: 256
  batch_size: 128
  n_epochs: 8
  learning_rate: lin_4e-4
  kl_target: 0.02
  policy_kwargs: "dict(log_std_init=-0.5, activation_fn=nn.ReLU)"
  gae_lambda: 0.95
  autoscale: false

HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  normalize: true
  n_steps: 128
  batch_size: 128
  n_epochs: 8
  learning_rate: lin_6e-4
  gamma: 0.98
  gae_lambda: 0.92
  kl_target: 0.02
  policy_kwargs: "dict(log_std_init=-1)"
  autoscale: false
