# Runs as many of a sweep's runs at once as fit on the available cores.
_target_: exptrain.sweep.launcher.CoreLauncher
cores: null
