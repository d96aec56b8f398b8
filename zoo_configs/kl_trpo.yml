# TRPO. A key that is left out takes the default of the class.
# A block whose learning rate is for the env's own units turns autoscale off.

default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 8
  normalize: {norm_obs: true, norm_reward: false}
  n_steps: 64
  gae_lambda: 0.85
  target_kl: lin_0.05
  n_critic_updates: 20
  learning_rate: lin_3e-3
  batch_size: 128
  autoscale: false

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 4
  normalize: true
  n_steps: 256
  gae_lambda: 0.9
  target_kl: lin_0.05
  cg_damping: 0.03
  n_critic_updates: 20
  learning_rate: lin_3e-3
  batch_size: 128
  autoscale: false

# The prior favours action 0, which fires no engine: an episode ends only once the lander is at rest.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  n_envs: 8
  n_steps: 96
  gamma: 0.997
  gae_lambda: 0.93
  temperature: 0.4
  prior: [0.55, 0.15, 0.15, 0.15]
  target_kl: lin_0.07
  cg_damping: 0.3
  n_critic_updates: 20
  learning_rate: lin_3e-3
  policy_kwargs: "dict(activation_fn=nn.ReLU)"
  batch_size: 128
  autoscale: false

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

# At gamma 0.99 some seeds learn to sprint and fall.
Hopper-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  gamma: 0.995

Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  normalize: true
  n_steps: 128
  batch_size: 256
  n_critic_updates: 8
  target_kl: lin_0.04
  cg_max_steps: 10
  gamma: 0.98
  gae_lambda: 0.92
  cg_damping: 0.03
  learning_rate: lin_2e-3
  policy_kwargs: "dict(log_std_init=-1, activation_fn=nn.ReLU)"
  autoscale: false
