-- The module popen.

local native, import = ...
local errno = import('errno')
local errors = import('box/error')
local host = import('host')

local popen = {
    opts = {INHERIT = 'inherit', DEVNULL = 'devnull', CLOSE = 'close', PIPE = 'pipe'},
    state = {ALIVE = 'alive', EXITED = 'exited', SIGNALED = 'signaled'},
    stream = {OPEN = 'open', CLOSED = 'closed'},
    signal = native.constants('signal'),
}

local STREAMS = {'stdin', 'stdout', 'stderr'}
local DESTINATIONS = {inherit = true, devnull = true, close = true, pipe = true}
local FLAGS = {shell = false, setsid = false, close_fds = true, restore_signals = true, group_signal = false, keep_child = false}

local SIGNAL_NAMES = {}
for name, number in pairs(popen.signal) do
    -- These two are second names.
    if name ~= 'SIGIOT' and name ~= 'SIGPOLL' then
        SIGNAL_NAMES[number] = name
    end
end

local function wrong(caller, parameter, expected, given)
    errors.illegal(('popen.%s: wrong parameter "%s": expected %s, got %s'):format(caller, parameter, expected, given))
end

local function check(value, wanted, parameter, is_optional)
    if type(value) ~= wanted and not (is_optional and value == nil) then
        wrong('new', parameter, wanted .. (is_optional and ' or nil' or ''), type(value))
    end
    return value
end

local Process = {}

local function child_of(self)
    return self._child or errors.illegal('popen: attempt to operate on a closed handle')
end

local function pipe_of(self, stream)
    local child = child_of(self)
    if self._options[stream] ~= 'pipe' then
        errors.illegal('popen: handle does not support the requested IO operation')
    end
    return child[stream]
end

local function open_pipe_of(self, stream)
    return pipe_of(self, stream) or errors.illegal('popen: attempt to operate on a closed file descriptor')
end

-- Its use of `self` also keeps a handle that only the waiting call has from being collected.
local function failure_of(self, action, code)
    local context = ('popen: cannot %s process %d'):format(action, self._pid)
    return code == errno.ETIMEDOUT and host.timed_out() or host.system_error(context, code)
end

local function status_of(self)
    local status = self._wait_status or native.process_status(child_of(self).id)
    self._wait_status = status or false
    if not status then
        return {state = 'alive'}
    end
    local signal = bit.band(status, 0x7f)
    if signal == 0 then
        return {state = 'exited', exit_code = bit.rshift(status, 8)}
    end
    return {state = 'signaled', signo = signal, signame = SIGNAL_NAMES[signal] or 'unknown'}
end

function Process:info()
    local child = child_of(self)
    local info = {command = self._command, opts = {}, status = status_of(self)}
    info.pid = info.status.state == 'alive' and child.pid or nil
    for name, value in pairs(self._options) do
        info.opts[name] = value
    end
    for _, stream in ipairs(STREAMS) do
        info[stream] = self._options[stream] == 'pipe' and (child[stream] and 'open' or 'closed') or nil
    end
    return info
end

function Process:read(options)
    options = options or {}
    if options.stdout and options.stderr then
        errors.illegal('popen: reading from both stdout and stderr at one call is not supported')
    end
    local pipe = open_pipe_of(self, options.stderr and 'stderr' or 'stdout')
    local bytes, code = host.when_ready(native.pipe_read, pipe, host.READ, host.deadline(options.timeout))
    if code then
        return nil, failure_of(self, 'read from', code)
    end
    return bytes
end

function Process:write(bytes, options)
    if type(bytes) ~= 'string' then
        errors.illegal('Bad params, use: ph:write(str[, {timeout = <number>}])')
    end
    local code = host.write_all(native.pipe_write, open_pipe_of(self, 'stdin'), bytes, host.deadline(options and options.timeout))
    if code then
        return nil, failure_of(self, 'write to', code)
    end
    return true
end

function Process:shutdown(options)
    local chosen = {}
    for _, stream in ipairs(STREAMS) do
        if options and options[stream] then
            chosen[stream] = pipe_of(self, stream) or false
        end
    end
    if next(chosen) == nil then
        errors.illegal('popen: neither stdin, stdout nor stderr is set')
    end
    for stream, pipe in pairs(chosen) do
        self._child[stream] = nil
        if pipe then
            native.fd_close(pipe)
        end
    end
    return true
end

function Process:wait(options)
    local child, deadline = child_of(self), host.deadline(options and options.timeout)
    local _, code = native.fd_wait(child.pidfd, host.READ, host.remaining(deadline))
    if code then
        return nil, failure_of(self, 'wait for', code)
    end
    return status_of(self)
end

function Process:signal(number)
    if type(number) ~= 'number' then
        errors.illegal('Bad params, use: ph:signal(signo)')
    end
    local _, code = native.process_signal(child_of(self).id, number)
    if code == errno.ESRCH then
        return nil, host.system_error(('Attempt to send a signal %d to a process that does not exist anymore'):format(number), code)
    elseif code then
        return nil, failure_of(self, 'signal', code)
    end
    return true
end

function Process:terminate() return self:signal(popen.signal.SIGTERM) end
function Process:kill() return self:signal(popen.signal.SIGKILL) end

-- It kills the child, unless that is to be kept.
local function release(child)
    native.process_release(child.id)
    for _, name in ipairs({'pidfd', unpack(STREAMS)}) do
        if child[name] then
            native.fd_close(child[name])
        end
    end
end

function Process:close()
    if self._child then
        release(self._child)
        self._child = false
    end
    return true
end

local process_mt = {}

function process_mt.__index(self, key)
    if Process[key] then
        return Process[key]
    elseif not self._child then
        errors.illegal('Attempt to index a closed popen handle')
    end
    return self:info()[key]
end

function process_mt.__serialize(self)
    return self._child and self:info() or '<closed popen handle>'
end

local function options_of(given)
    local options = {}
    for _, stream in ipairs(STREAMS) do
        options[stream] = given[stream] or 'inherit'
        if not DESTINATIONS[options[stream]] then
            local shown = type(given[stream]) == 'string' and given[stream] or type(given[stream])
            wrong('new', 'opts.' .. stream, 'popen.opts.<...> constant', shown)
        end
    end
    for name, default in pairs(FLAGS) do
        local flag = check(given[name], 'boolean', 'opts.' .. name, true)
        options[name] = flag or flag == nil and default
    end
    return options
end

local function environment_of(variables)
    local lines = {}
    for name, value in pairs(variables) do
        if type(name) ~= 'string' or type(value) ~= 'string' then
            wrong('new', 'opts.env', '{[<string>] = <string>, ...}', 'a non-string key or value')
        end
        table.insert(lines, name .. '=' .. value)
    end
    return lines
end

function popen.new(argv, given)
    check(argv, 'table', 'argv')
    given = check(given, 'table', 'opts', true) or {}
    local options = options_of(given)
    local arguments, shown = options.shell and {'/bin/sh', '-c'} or {}, options.shell and {'sh', '-c'} or {}
    for position, argument in ipairs(argv) do
        table.insert(arguments, check(argument, 'string', ('argv[%d]'):format(position)))
        table.insert(shown, argument:find('^[%w_./=-]+$') and argument or "'" .. argument .. "'")
    end
    local environment = environment_of(check(given.env, 'table', 'opts.env', true) or import('os').environ())
    local inherited = check(given.inherit_fds, 'table', 'opts.inherit_fds', true) or {}
    local child, code = native.process_spawn(arguments, environment, options, inherited)
    if code then
        return nil, host.system_error(('popen: cannot run %s'):format(arguments[1]), code)
    end
    return setmetatable({
        _child = child, _guard = host.guard(release, child), _options = options, _command = table.concat(shown, ' '),
        _pid = child.pid, _wait_status = false,
    }, process_mt)
end

function popen.shell(command, mode)
    if type(command) ~= 'string' then
        wrong('shell', 'command', 'string', type(command))
    elseif mode ~= nil and type(mode) ~= 'string' then
        wrong('shell', 'mode', 'string or nil', type(mode))
    elseif mode and mode:find('[^rwR]') then
        wrong('shell', 'mode', "'r', 'w', 'R' or its combination", mode)
    end
    local function piped(letter)
        return mode and mode:find(letter) and 'pipe' or nil
    end
    return popen.new({command}, {
        shell = true, setsid = true, group_signal = true, stdin = piped('w'), stdout = piped('r'), stderr = piped('R'),
    })
end

return popen
