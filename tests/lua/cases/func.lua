local func = box.schema.func

rawset(_G, 'app', {sum = function(a, b) return a + b, 'done' end, who = box.session.effective_user})
function _G.app:is_self() return self == _G.app end

case('create, exists and drop', function()
    func.create('f')
    return func.exists('f'), try(func.create, 'f'), try(func.create, 'f', {if_not_exists = true}), func.drop('f'), func.exists('f'),
        box.func.f, try(func.drop, 'f'), try(func.drop, 'f', {if_exists = true})
end)
case('bad options', function()
    return try(func.create, 'f', {setiud = true}), select(2, pcall(func.create, 'f', {language = 'cobol'})).code,
        try(func.create, 'f', {body = 1})
end)
case3('its members', function()
    func.create('described', {body = 'function() end', is_deterministic = true, comment = 'a'})
    func.create('bare')
    local members = {table.copy(box.func.described), table.copy(box.func.bare)}
    members[1].id, members[2].id = nil, nil
    return members
end)
case('calling a global', function()
    func.create('app.sum')
    func.create('app:is_self')
    func.create('missing')
    local sum = box.func['app.sum']
    return {sum:call({1, 2})}, box.func['app:is_self']:call(), try(box.func.missing.call, box.func.missing), try(sum.call, sum, 1)
end)
case('a stored body', function()
    func.create('twice', {body = 'function(a) return 2 * a, box ~= nil end'})
    return box.func.twice:call({4})
end)
case('a sandboxed body', function()
    func.create('closed', {body = 'function() return box, math.abs(-1) end', is_sandboxed = true})
    return box.func.closed:call()
end)
case('bad bodies', function()
    return (pcall(func.create, 'a', {body = 'function('})), try(func.create, 'a', {body = '1'}), func.exists('a')
end)
case('the right to call, and setuid', function()
    box.schema.user.create('ann')
    func.create('app.who', {setuid = true})
    local who = box.func['app.who']
    local before = try(box.session.su, 'ann', who.call, who)
    box.schema.user.grant('ann', 'execute', 'function', 'app.who')
    return before, box.session.su('ann', who.call, who), who:drop(), #box.schema.user.info('ann')
end)
case3('raw arguments', function()
    func.create('raw', {body = 'function(object) return object:decode() end', takes_raw_args = true})
    return box.func.raw:call({1, 2})
end)
