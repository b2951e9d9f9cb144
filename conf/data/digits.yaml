_target_: exptrain.data.digits.read
