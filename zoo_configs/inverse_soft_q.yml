# InverseSoftQ, with the demonstrations from --data. A key that is left out takes the default of the class.

default:
  policy: MlpPolicy
  n_timesteps: !!float 2e4
