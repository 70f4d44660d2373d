local fiber = require('fiber')
local session = box.session

box.schema.user.create('ann')

local function in_fiber(work)
    local started = fiber.new(work)
    started:set_joinable(true)
    return select(2, started:join())
end

local function users()
    return {session.user(), session.uid(), session.effective_user(), session.euid()}
end

case("the script's session", function() return users(), session.type(), session.peer(), session.id() > 0, session.sync() end)
case('exists', function() return session.exists(session.id()), session.exists(1e6), try(session.peer, 1e6) end)
case('su with a function', function()
    return session.su('ann', users), session.su(0, users), {session.su('ann', select, 1, 'a', 'b')}, users()
end)
case('su ends at an error', function() return (pcall(session.su, 'ann', error, 'a')), users() end)
case('su without a function', function()
    return in_fiber(function()
        session.su('ann')
        local between = users()
        session.su('admin')
        return between, users()
    end)
end)
case('bad arguments of su', function()
    return try(session.su, 'bob'), try(session.su, 999), try(session.su), try(session.su, 'ann', 1), try(session.su, 'public')
end)
case('a new fiber has its own session', function()
    session.storage.mark = 1
    local id = session.id()
    return session.storage.mark, in_fiber(function() return session.id() ~= id, session.storage.mark, session.type(), users() end)
end)
case('the lists of triggers', function()
    local counts = {}
    for _, event in ipairs({'on_connect', 'on_disconnect', 'on_auth'}) do
        local trigger = session[event](function() end)
        counts[event] = {#session[event](), session[event](nil, trigger), #session[event]()}
    end
    return counts
end)
