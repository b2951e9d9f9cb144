_target_: gossip.Gossip
workers: null
local_steps: 4
