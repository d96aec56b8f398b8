# SoftQL. A key that is left out takes the default of the class.

default:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 2e4
  temperature: 0.1
