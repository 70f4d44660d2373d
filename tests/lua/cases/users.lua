local user, role, su = box.schema.user, box.schema.role, box.session.su
local s = box.schema.space.create('s')
s:create_index('id')

case('a new user', function()
    user.create('ann', {password = 'secret'})
    return user.exists('ann'), user.exists('bob'), role.exists('ann'), box.space._user.index.name:get('ann')[5], user.info('ann')
end)
case('names that are taken or unknown', function()
    return try(user.create, 'ann'), try(user.create, 'ann', {if_not_exists = true}), try(role.create, 'ann'), try(user.create, 'public'),
        try(user.drop, 'bob'), try(user.drop, 'bob', {if_exists = true}), try(role.drop, 'bob'), try(user.info, 'bob')
end)
case('the system users stay', function() return try(user.drop, 'guest'), try(user.drop, 'admin'), try(role.drop, 'public') end)
case('rights on a space', function()
    local before = try(su, 'ann', s.select, s)
    user.grant('ann', 'read', 'space', 's')
    return before, su('ann', s.select, s), try(su, 'ann', s.insert, s, {1}), try(su, 'ann', s.truncate, s)
end)
case('granting twice', function()
    return try(user.grant, 'ann', 'read', 'space', 's'), try(user.grant, 'ann', 'read', 'space', 's', {if_not_exists = true}),
        try(user.grant, 'ann', 'read,write', 'space', 's'), try(user.grant, 'ann', 'usage', 'universe'), try(user.grant, 'ann', 'public')
end)
case('revoking twice', function()
    return try(user.revoke, 'ann', 'read,write', 'space', 's'), try(user.revoke, 'ann', 'read', 'space', 's'),
        try(user.revoke, 'ann', 'read', 'space', 's', {if_exists = true}), try(user.revoke, 'ann', 'super'),
        try(user.revoke, 'ann', 'read', 'universe')
end)
case3('bad grants', function()
    return try(user.grant, 'bob', 'read', 'universe'), try(user.grant, 'ann', 'read', 'space', 'missing'),
        try(user.grant, 'ann', 'missing'), try(user.grant, 'ann', 'read', 'table', 's'), try(user.grant, 'ann', 'execute', 'space', 's'),
        try(user.grant, 'ann', 'execute', 'function', 'missing'), try(user.grant, 'ann', 'raed', 'space', 's')
end)
case('the usual lines of a script', function()
    return try(user.grant, 'guest', 'read,write,execute', 'universe', nil, {if_not_exists = true}),
        try(user.grant, 'guest', 'super', nil, nil, {if_not_exists = true}), try(user.grant, 'guest', 'create, drop', 'space'),
        try(user.grant, 'guest', 'replication'), user.info('guest')
end)
case('roles', function()
    role.create('reader')
    role.grant('reader', 'read', 'space', 's')
    user.grant('ann', 'reader')
    return role.info('reader'), su('ann', s.count, s), try(role.grant, 'reader', 'reader'),
        try(role.grant, 'reader', 'session', 'universe'), role.drop('reader'), try(su, 'ann', s.count, s)
end)
case('passwords', function()
    user.passwd('ann', 'other')
    return box.space._user.index.name:get('ann')[5]['chap-sha1'] == user.password('other'), try(user.passwd, 'bob', 'a'),
        try(user.passwd, 'guest', 'a'), (pcall(user.passwd))
end)
case('disabling', function()
    user.disable('ann')
    local disabled = user.info('ann')
    user.enable('ann')
    return disabled, user.info('ann')
end)
case('what a user owns goes with it', function()
    user.create('owner')
    user.grant('owner', 'read,write,create', 'universe')
    su('owner', function() box.schema.space.create('owned'):create_index('id') end)
    user.drop('owner')
    return box.space.owned, user.exists('owner')
end)
case('a user without rights defines nothing', function()
    local function code_of(...) return select(2, pcall(su, 'ann', ...)).code end
    return try(su, 'ann', box.schema.space.create, 'a'), code_of(user.create, 'a'), code_of(s.drop, s), box.space.s == s
end)
case3('a slip in a list of rights changes nothing', function()
    box.schema.user.create('slip')
    box.schema.user.grant('slip', 'read, write', 'universe')
    return try(box.schema.user.grant, 'slip', 'create,exec', 'universe'), try(box.schema.user.revoke, 'slip', 'read,wrte', 'universe'),
        box.schema.user.info('slip')
end)
