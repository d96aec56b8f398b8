# REINFORCE. A key that is left out takes the default of the class.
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

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 1
  normalize: true
  n_steps: 1000
  gamma: 0.995
  learning_rate: lin_3e-3
  policy_kwargs: "dict(activation_fn=nn.ReLU)"
  autoscale: false

Hopper-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 4
  normalize: true
  n_steps: 500
  gamma: 0.99
  learning_rate: lin_3e-3
  normalize_advantage: true
  policy_kwargs: "dict(log_std_init=-0.5)"
  autoscale: false

Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 4
  normalize: true
  n_steps: 500
  gamma: 0.99
  learning_rate: lin_3e-3
  normalize_advantage: true
  policy_kwargs: "dict(log_std_init=-0.5)"
  autoscale: false

HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 4
  normalize: true
  n_steps: 500
  gamma: 0.99
  learning_rate: lin_3e-3
  normalize_advantage: true
  policy_kwargs: "dict(log_std_init=-0.5)"
  autoscale: false
