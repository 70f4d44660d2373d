local strict = require('strict')

local function run(code)
    return try(loadstring(code, '@chunk.lua'))
end

case('an undeclared global is an error', function()
    strict.on()
    return run('return missing'), run('(function() fresh = 1 end)()'), rawget(_G, 'fresh')
end)
case('a main chunk declares globals', function()
    return run('declared = nil'), run('return (function() declared = 2 return declared end)()')
end)
case('it can be turned off', function()
    strict.off()
    strict.off()
    return run('return missing'), run('(function() fresh = 1 end)()'), rawget(_G, 'fresh')
end)
case3('the options of compat', function()
    local compat = require('compat')
    local before = compat.yaml_pretty_multiline
    compat.yaml_pretty_multiline = 'old'
    local after = compat.yaml_pretty_multiline
    compat({yaml_pretty_multiline = 'default'})
    return before.current, before.default, after.current, compat.binary_data_decoding:is_new(), try(compat, {missing = 'new'}),
        try(compat, {sql_priv = true})
end)
case3("an option of the script's in compat", function()
    local compat, calls = require('compat'), {}
    local function note(is_new) table.insert(calls, is_new) end
    compat.add_option({name = 'own', default = 'old', brief = '', action = note, run_action_now = true})
    compat.own = 'new'
    return calls, compat.own:is_new(), compat.own:is_old()
end)
