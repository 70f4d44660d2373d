local fiber = require('fiber')
local net_box = require('net.box')

local ADDRESS = 'unix/:./node.sock'
box.cfg({listen = ADDRESS})
box.schema.user.grant('guest', 'super')
box.schema.user.create('alice', {password = 'secret'})
box.schema.user.grant('alice', 'execute', 'universe')
local items = box.schema.space.create('items', {format = {{'id', 'unsigned'}, {'name', 'string'}}})
items:create_index('primary')
items:create_index('name', {parts = {'name'}, unique = false})

local gate = fiber.channel()
rawset(_G, 'echo', function(...) return ... end)
rawset(_G, 'held', function() return gate:get() end)
rawset(_G, 'pushing', function() return box.session.push('a'), box.session.push({2}) end)

local remote = net_box.connect(ADDRESS)

case('a connection is active', function()
    return remote.state, remote.error, remote.host, remote.port, remote:is_connected(), remote:ping(), remote:wait_connected(0),
        remote:wait_state('closed', 0.001), remote.peer_uuid == box.info.uuid
end)

case('call and eval', function()
    return {remote:call('echo', {1, box.NULL, {a = 'b'}, 2^53})}, {remote:eval('return ...', {'x'})}, select('#', remote:eval(''))
end)

case('errors keep their codes', function()
    return try(remote.call, remote, 'missing'), try(remote.eval, remote, 'box.error({code = 777, reason = "own"})'),
        try(remote.call, remote, 'echo', 1), try(remote.call, 'echo')
end)

case3('an error keeps its type and its cause', function()
    local _, failure = pcall(remote.eval, remote, 'box.error({type = "Own", reason = "a", prev = box.error.new({reason = "b"})})')
    return failure.type, failure.message, failure.prev.message
end)

case('logins', function()
    local refused = net_box.connect(ADDRESS, {user = 'alice', password = 'wrong'})
    return net_box.connect('alice:secret@' .. ADDRESS):eval('return box.session.user()'), refused.state, refused:ping(),
        net_box.new('unix/', './node.sock', {user = 'alice', password = 'secret'}):eval('return box.session.user()')
end)

case('a space is written', function()
    local space = remote.space.items
    return space:insert({1, 'a'}), space:replace({2, 'b'}).name, space:update(2, {{'=', 2, 'c'}}), {space:upsert({3, 'c'}, {})},
        space:insert({4, 'd'}), space:delete(4), {space:delete(4)}, (pcall(space.insert, space, {1, 'a'}))
end)

case('a space is read', function()
    local space, index = remote.space.items, remote.space.items.index.name
    return space:get(1):tomap({names_only = true}), space:get(9), space:select(), space:select(1, {iterator = 'GT', limit = 1}),
        index:select('c', {offset = 1}), index:min(), index:max(), index:count('c'),
        try(space.select, space, 1, {iterator = 'other'})
end)

case3('the schema is described', function()
    local space = remote.space[items.id]
    return space.name, space.engine, space:format(), space.index[1].name, space.index.name.unique, space.index.name.parts
end)

case3('a select goes on from a position', function()
    local first, position = remote.space.items:select(nil, {limit = 1, fetch_pos = true})
    return first, remote.space.items:select(nil, {limit = 1, after = position}), remote.space.items:select(nil, {after = {2, 'c'}})
end)

case('the schema is loaded again when it changes', function()
    local reloads = fiber.channel(10)
    local trigger = remote:on_schema_reload(function() reloads:put(true) end)
    box.schema.space.create('later')
    remote:ping()
    reloads:get()
    remote:on_schema_reload(nil, trigger)
    return remote.space.later.name
end)

case3('a request times out, and the connection goes on', function()
    local outcome = try(remote.call, remote, 'held', {}, {timeout = 0.01})
    gate:put('late')
    return outcome, remote:call('echo', {1})
end)

case3('a future', function()
    local future = remote:call('held', {}, {is_async = true})
    local early = {future:is_ready(), try(future.result, future), try(future.wait_result, future, 0.001)}
    gate:put('done')
    local discarded = remote:call('echo', {}, {is_async = true})
    discarded:discard()
    return early, future:wait_result(), future:is_ready(), try(discarded.result, discarded),
        remote.space.items:get(1, {is_async = true}):wait_result()
end)

case('pushes', function()
    local pushed, iterated = {}, {}
    remote:call('pushing', {}, {on_push = table.insert, on_push_ctx = pushed})
    for position, value in remote:call('pushing', {}, {is_async = true}):pairs() do
        iterated[position] = value
    end
    return pushed, iterated
end)

case3('a stream has its own transaction and spaces', function()
    local stream = remote:new_stream()
    stream:begin()
    stream.space.items:replace({7, 'gone'})
    stream:rollback()
    return stream.state, remote.space.items:get(7), stream:call('echo', {1})
end)

case3('a watcher gets each value', function()
    local values = fiber.channel(10)
    box.broadcast('case', 1)
    local watcher = remote:watch('case', function(name, value) values:put({name, value}) end)
    local first = values:get()
    box.broadcast('case', {2})
    return first, values:get(), remote:watch_once('case'), tostring(watcher), watcher:unregister(), (pcall(watcher.unregister, watcher))
end)

case3('closing fails what is pending, and runs the triggers', function()
    local other, events = net_box.connect(ADDRESS, {wait_connected = false}), {}
    other:on_connect(function() table.insert(events, 'connect') end)
    other:on_disconnect(function() table.insert(events, 'disconnect') end)
    local before = other.state
    other:wait_connected()
    local future = other:call('held', {}, {is_async = true})
    other:ping()
    other:close()
    gate:put(true)
    return before, events, other.state, other.error, try(future.wait_result, future), try(other.eval, other, '')
end)

case('a connection is made again until the server is there', function()
    local failed = net_box.connect('unix/:./later.sock')
    local patient = net_box.connect('unix/:./later.sock', {reconnect_after = 0.01, wait_connected = false})
    patient:wait_state('error_reconnect')
    box.cfg({listen = 'unix/:./later.sock'})
    local is_connected = patient:wait_connected()
    box.cfg({listen = ADDRESS})
    return failed.state, failed:is_connected(), is_connected, patient.error, patient:ping()
end)

case('a connection that is dropped is closed', function()
    local id = net_box.connect(ADDRESS):eval('return box.session.id()')
    while box.session.exists(id) do
        collectgarbage()
        fiber.sleep(0.001)
    end
    return true
end)

case('self runs in the caller', function()
    local own = net_box.self
    return own:ping(), own:call('echo', {1, {2}}), own:eval('return ...', {3}), own.space.items:get(1), try(own.call, own, 'missing')
end)
