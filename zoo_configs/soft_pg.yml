# SoftPG. A key that is left out takes the default of the class.

# Against a uniform prior the entropy term is never a bonus, so it cannot pay to put off the end of an episode.
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  prior: uniform
  temperature: 0.001

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e5
  n_envs: 8
  normalize: true
  n_steps: 64
  gae_lambda: 0.9
  temperature: 0
  learning_rate: lin_6e-3
  n_critic_updates: 5
  normalize_advantage: true

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  n_envs: 4
  normalize: true
  n_steps: 128
  gamma: 0.999
  gae_lambda: 0.98
  temperature: 0
  learning_rate: lin_6e-3
  n_critic_updates: 10
  normalize_advantage: true

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 8
  normalize: true
  n_steps: 64
  gamma: 0.93
  gae_lambda: 0.8
  temperature: 0
  learning_rate: lin_3e-3
  n_critic_updates: 8
  normalize_advantage: true
  policy_kwargs: "dict(activation_fn=nn.ReLU)"
