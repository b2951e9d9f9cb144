kind: restoration
