-- What Tarantool's replication tests call to control servers and to wait for them. Commands go to tests/python/replication.

local clock, fiber, socket, yaml = require('clock'), require('fiber'), require('socket'), require('yaml')

local WAIT_SECONDS = 10

local test_run = {}

function test_run:cmd(command)
    local runner = assert(socket.tcp_connect('unix/', os.getenv('TEST_RUN_SOCKET')))
    runner:write(command:gsub('\n', ' ') .. '\n')
    local answer = runner:read(2 ^ 24)
    runner:close()
    assert(answer ~= '', 'the runner has failed on: ' .. command)
    local value = yaml.decode(answer)
    if type(value) == 'table' and type(value[1]) == 'table' and value[1].error then
        error(value[1].error, 0)
    end
    return value
end

function test_run:switch(name)
    return self:cmd('switch ' .. name)
end

function test_run:eval(name, statement)
    return self:cmd(('evaluate %s %s'):format(name, statement))
end

function test_run:get_cfg(key)
    return ({engine = 'memtx'})[key]
end

function test_run:wait_cond(condition, seconds, pause)
    local deadline = clock.monotonic() + math.min(seconds or WAIT_SECONDS, WAIT_SECONDS)
    local results = {condition()}
    while not results[1] and clock.monotonic() < deadline do
        fiber.sleep(pause or 0.005)
        results = {condition()}
    end
    return unpack(results)
end

-- For waits whose tests expect no result.
local function await(what, condition)
    assert(test_run:wait_cond(condition), 'timed out waiting for ' .. what)
end

function test_run:get_server_id(name)
    return self:eval(name, 'box.info.id')[1]
end

function test_run:get_vclock(name)
    return self:eval(name, 'box.info.vclock')[1]
end

function test_run:get_lsn(name, id)
    return self:get_vclock(name)[id]
end

function test_run:wait_vclock(name, goal)
    await('the vclock of ' .. name, function()
        local vclock = self:get_vclock(name)
        for id, lsn in pairs(goal) do
            if id ~= 0 and lsn ~= nil and (tonumber(vclock[id]) or 0) < lsn then
                return false
            end
        end
        return true
    end)
end

function test_run:wait_lsn(name, origin)
    local id = self:get_server_id(origin)
    self:wait_vclock(name, {[id] = self:get_lsn(origin, id)})
end

function test_run:get_cluster_vclock(names)
    local highest = {}
    for _, name in ipairs(names) do
        for id, lsn in pairs(self:get_vclock(name)) do
            highest[id] = math.max(highest[id] or 0, tonumber(lsn) or 0)
        end
    end
    return setmetatable(highest, {__serialize = 'map'})
end

function test_run:wait_cluster_vclock(names, goal)
    for _, name in ipairs(names) do
        self:wait_vclock(name, goal)
    end
    return goal
end

function test_run:create_cluster(names, suite, options)
    for _, name in ipairs(names) do
        self:cmd(("create server %s with script='%s/%s.lua'"):format(name, suite or 'replication', name))
        self:cmd(("start server %s with wait=False, args='%s'"):format(name, options and options.args or ''))
    end
end

function test_run:drop_cluster(names)
    for _, name in ipairs(names) do
        self:cmd('delete server ' .. name)
    end
end

function test_run:cleanup_cluster()
    for _, member in ipairs(box.space._cluster:select()) do
        if member[1] ~= box.info.id then
            box.space._cluster:delete(member[1])
        end
    end
end

function test_run:wait_fullmesh(names)
    local ids = {}
    for _, name in ipairs(names) do
        await(name .. ' to join', function()
            ids[name] = tonumber(self:eval(name, 'box.info.status ~= "loading" and box.info.id')[1])
            return (ids[name] or 0) > 0
        end)
    end
    for name in pairs(ids) do
        for other, id in pairs(ids) do
            local status = ('((box.info.replication[%d] or {}).upstream or {}).status'):format(id)
            await(('%s to follow %s'):format(name, other), function()
                return name == other or self:eval(name, status)[1] == 'follow'
            end)
        end
    end
end

local function wait_link(side, id, wanted)
    local link
    local has_matched = test_run:wait_cond(function()
        link = (box.info.replication[id] or {})[side]
        if not link or wanted.status and link.status ~= wanted.status then
            return false
        elseif type(wanted.message_re) == 'string' then
            return (link.message or ''):find(wanted.message_re)
        end
        -- box.NULL asks for no message.
        return type(wanted.message_re) == 'nil' or link.message == nil
    end)
    if has_matched then
        return true
    end
    return false, link
end

function test_run:wait_upstream(id, wanted)
    return wait_link('upstream', id, wanted)
end

function test_run:wait_downstream(id, wanted)
    return wait_link('downstream', id, wanted)
end

-- Gives the last match since the server's last start.
function test_run:grep_log(name, pattern, _, options)
    options = options or {}
    local found
    for line in io.lines(options.filename or self:cmd('log ' .. name)) do
        if line == '-- started --' and not options.noreset then
            found = nil
        end
        found = line:match(pattern) or found
    end
    return found
end

function test_run:wait_log(name, pattern, bytes, seconds, options)
    return (self:wait_cond(function() return self:grep_log(name, pattern, bytes, options) end, seconds))
end

return {new = function() return test_run end}
