# Packs a sweep's runs onto the granted cores.
_target_: exptrain.sweep.launcher.CoreLauncher
cores: null
