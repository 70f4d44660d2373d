-- The module compat. Tarantool's own options can be set and read, but lycosa always behaves as their defaults say.

local BUILT_IN = {
    new = {
        'binary_data_decoding', 'box_cfg_replication_sync_timeout', 'box_info_cluster_meaning', 'box_space_execute_priv',
        'box_space_max', 'box_tuple_extension', 'box_tuple_new_vararg', 'c_func_iproto_multireturn', 'fiber_channel_close_mode',
        'fiber_slice_default', 'json_escape_forward_slash', 'sql_priv', 'sql_seq_scan_default', 'yaml_pretty_multiline',
    },
    old = {
        'box_consider_system_spaces_synchronous', 'box_error_serialize_verbose', 'box_error_unpack_type_and_code',
        'box_session_push_deprecation', 'console_session_scope_vars', 'replication_synchro_timeout', 'wal_cleanup_delay_deprecation',
    },
}
local CHOICES = {new = true, old = true, default = true}

local compat = {}
-- The first has each option under its name, and the second has the names in the order of their adding.
local options, names = {}, {}

local function effective(option)
    return option.current == 'default' and option.default or option.current
end

local view_mt = {
    __index = {
        is_new = function(view) return effective(view) == 'new' end,
        is_old = function(view) return effective(view) == 'old' end,
    },
}

local function find(name)
    return options[name] or error(('Invalid option %s'):format(name), 0)
end

local function get(_, name)
    local option = find(name)
    return setmetatable({current = option.current, default = option.default, brief = option.brief, obsolete = option.obsolete}, view_mt)
end

local function set(_, name, choice)
    local option = find(name)
    if not CHOICES[choice] then
        error(('Invalid argument %s in option %s'):format(choice, name), 0)
    elseif option.obsolete and choice == 'old' then
        error(('Chosen option %s is no longer available'):format(name), 0)
    end
    local before, after = effective(option), effective({current = choice, default = option.default})
    if option.action and after ~= before then
        option.action(after == 'new')
    end
    option.current = choice
end

local function set_all(_, choices)
    if type(choices) ~= 'table' then
        error("usage: compat({<option_name> = 'new'/'old'/'default'})", 0)
    end
    for name, choice in pairs(choices) do
        set(compat, name, choice)
    end
end

local function summary()
    local lines = {}
    for position, name in ipairs(names) do
        local option = options[name]
        lines[position] = {[name] = option.current == 'default' and ('default (%s)'):format(option.default) or option.current}
    end
    return lines
end

-- An option that is added again keeps its choice.
function compat.add_option(given)
    if type(given) ~= 'table' or type(given.name) ~= 'string' or type(given.brief) ~= 'string'
        or given.default ~= 'new' and given.default ~= 'old' then
        error("usage: compat.add_option({name = '...', default = 'new'/'old', brief = '...', action = func, run_action_now = true})", 0)
    end
    local known = options[given.name]
    if not known then
        table.insert(names, given.name)
    end
    options[given.name] = {
        current = known and known.current or 'default', default = given.default, brief = given.brief, obsolete = given.obsolete,
        action = given.action,
    }
    if given.action and given.run_action_now then
        given.action(effective(options[given.name]) == 'new')
    end
end

-- Gives the Lua code that sets every option.
function compat.dump(mode)
    if mode ~= nil and mode ~= 'current' and not CHOICES[mode] then
        error("usage: compat.dump('new'/'old'/'default'/'current'/nil)", 0)
    end
    local lines = {}
    for position, name in ipairs(names) do
        local option = options[name]
        local choice = mode == 'current' and effective(option) or mode or option.current
        lines[position] = ("    %-38s = '%s',\n"):format(name, option.obsolete and choice == 'old' and 'new' or choice)
    end
    return ("require('compat')({\n%s})\n"):format(table.concat(lines))
end

function compat.help()
    return "Read an option as compat.NAME, and set it to 'new', 'old' or 'default'. compat.dump() gives code that sets them all."
end

for _, default in ipairs({'new', 'old'}) do
    for _, name in ipairs(BUILT_IN[default]) do
        compat.add_option({name = name, default = default, brief = ('lycosa always has the %s behaviour.'):format(default)})
    end
end

return setmetatable(compat, {__index = get, __newindex = set, __call = set_all, __serialize = summary})
