# SoftPG. A key that is left out takes the default of the class.
# The tuned blocks' learning rates are for the env's own units, so they turn autoscale off.

default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e5
  n_envs: 16
  normalize: true
  n_steps: 32
  gae_lambda: 0.85
  temperature: 0
  ent_coef: lin_0.02
  learning_rate: lin_4e-3
  n_critic_updates: 8
  normalize_advantage: true
  policy_kwargs: "dict(net_arch=[64, 64, 64], optimizer_kwargs=dict(betas=(0.5, 0.99), eps=1e-5))"
  autoscale: false

# Adam's usual momentum of 0.9 follows the gradients of earlier policies, which slows learning here.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  n_envs: 8
  normalize: true
  n_steps: 16
  gamma: 0.997
  gae_lambda: 0.95
  temperature: 0
  ent_coef: lin_0.02
  learning_rate: lin_2e-3
  n_critic_updates: 8
  normalize_advantage: true
  policy_kwargs: "dict(activation_fn=nn.ReLU, optimizer_kwargs=dict(betas=(0.3, 0.99), eps=1e-5))"
  autoscale: false

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e5
