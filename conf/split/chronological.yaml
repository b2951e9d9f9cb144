kind: chronological
