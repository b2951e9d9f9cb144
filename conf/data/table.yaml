# CSV, TSV, Parquet, xlsx or JSON: data.path=wine.csv data.targets=quality. See docs/tables.md.
_target_: exptrain.data.table.read
path: ???
targets: null
inputs: null
time: null
group: null
categorical: null
numeric: null
max_categories: 100
missing: null
separator: null
decimal: null
date_order: null
encoding: null
header: null
sheet: null
source: null
