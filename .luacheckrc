std = 'luajit'
max_line_length = 140
self = false

-- Scripts that run on a node have Tarantool's globals.
stds.node = {
    globals = {'box'},
    read_globals = {
        '_TARANTOOL', 'dostring', 'tonumber64', 'utf8',
        os = {other_fields = true}, package = {other_fields = true},
        string = {other_fields = true}, table = {other_fields = true},
    },
}
files['src/admin'] = {std = '+node'}
files['src/lua/lib/main.lua'] = {globals = {'package'}}
files['benches'] = {std = '+node', allow_defined = true, ignore = {'131'}}
files['tests'] = {std = '+node', read_globals = {'case', 'case3', 'release', 'seed', 'try'}}
