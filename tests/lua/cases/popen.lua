local popen = require('popen')
local PIPE = popen.opts.PIPE

local function read_all(child, options)
    local text = ''
    repeat
        local piece = assert(child:read(options))
        text = text .. piece
    until piece == ''
    return text
end

case('a child reads and writes its pipes', function()
    local child = popen.new({'/bin/cat'}, {stdin = PIPE, stdout = PIPE})
    return child:write('abc'), child:shutdown({stdin = true}), read_all(child), child:wait(), child.stdin, child.stdout, child:close()
end)

case('info', function()
    local child = popen.shell('exit 2', 'r')
    child:wait()
    return child:info(), child.pid, child.status
end)

case('standard error has its own pipe', function()
    local child = popen.new({'echo out; echo err >&2'}, {shell = true, stdout = popen.opts.DEVNULL, stderr = PIPE})
    return read_all(child, {stderr = true})
end)

case('the environment is inherited or given', function()
    os.setenv('CASE_WORD', 'inherited')
    local function word(env)
        return read_all(popen.new({'echo $CASE_WORD'}, {shell = true, stdout = PIPE, env = env}))
    end
    return word(), word({CASE_WORD = 'given'}), word({})
end)

case('signals', function()
    local first, second = popen.shell('read line', 'w'), popen.new({'/bin/cat'}, {stdin = PIPE})
    return first.status, first:kill(), first:wait(), second:terminate(), second:wait(), (second:kill())
end)

case3('timeouts', function()
    local child = popen.shell('exec sleep 1000', 'rw')
    return try(child.read, child, {timeout = 0.01}), try(child.wait, child, {timeout = 0.01}),
        try(child.write, child, ('x'):rep(1024 * 1024), {timeout = 0.01}), child:close()
end)

case('a stream that is no pipe, and a closed handle, are refused', function()
    local child = popen.shell('true', 'r')
    child:wait()
    return try(child.write, child, 'a'), try(child.shutdown, child, {}), child:shutdown({stdout = true}), try(child.read, child),
        child:close(), child:close(), try(child.wait, child)
end)

case('bad arguments', function()
    return try(popen.new, 'a'), try(popen.new, {1}), try(popen.new, {'/bin/true'}, {stdin = 'x'}),
        try(popen.new, {'/bin/true'}, {env = 1}), try(popen.shell, 1), try(popen.shell, 'true', 'x')
end)

case3('only the descriptors that are named are inherited', function()
    local near, far = require('socket').socketpair('AF_UNIX', 'SOCK_STREAM', 0)
    local function has(fd, inherited)
        return popen.new({'test -S /proc/self/fd/' .. fd}, {shell = true, inherit_fds = inherited}):wait().exit_code == 0
    end
    return has(far:fd(), {far:fd()}), has(near:fd(), {far:fd()}), has(far:fd())
end)
