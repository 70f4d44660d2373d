-- The module tap, which prints the results of tests in the Test Anything Protocol.

local _, import = ...
local runtime = import('runtime')
local ffi = import('ffi')

local Test = {}
local test_mt = {__index = Test}

-- A sandbox has no standard output, and its `print` writes to the log.
local function say(test, line)
    line = ('    '):rep(test.level) .. line
    if runtime.is_trusted then
        runtime.globals.io.write(line, '\n')
    else
        runtime.globals.print(line)
    end
end

-- Gives the script's frames, with the innermost first.
local function backtrace()
    local frames = {}
    for level = 2, math.huge do
        local frame = debug.getinfo(level, 'nSl')
        if not frame then
            return frames
        elseif not frame.source:find('^@builtin/') then
            table.insert(frames, {
                source = frame.source, src = frame.short_src, filename = frame.source:match('^@(.*)') or 'eval',
                line = frame.currentline, what = frame.what, name = frame.name, namewhat = frame.namewhat,
            })
        end
    end
end

local function explain(test, details)
    if test.trace then
        details.trace = backtrace()
        local innermost = details.trace[1] or {}
        details.filename, details.line = innermost.filename, innermost.line
    end
    if next(details) == nil then
        return
    end
    local yaml = import('yaml').new()
    yaml.cfg({encode_use_tostring = true})
    for line in yaml.encode(details):gmatch('[^\n]+') do
        say(test, '  ' .. line)
    end
end

function Test:diag(pattern, ...)
    say(self, '# ' .. (select('#', ...) > 0 and string.format(pattern, ...) or tostring(pattern)))
end

function Test:plan(count)
    self.planned = count
    say(self, ('1..%d'):format(count))
end

function Test:ok(condition, message, details)
    self.total = self.total + 1
    say(self, ('%s - %s'):format(condition and 'ok' or 'not ok', message))
    if not condition then
        self.failed = self.failed + 1
        explain(self, details or {})
    end
    return not not condition
end

function Test:fail(message, details)
    return self:ok(false, message, details)
end

function Test:skip(message, details)
    self:ok(true, ('%s # skip'):format(message), details)
end

local function judge(test, condition, got, expected, message, details)
    details = details or {}
    details.got, details.expected = got, expected
    return test:ok(condition, message, details)
end

-- A strict test tells box.NULL from nil.
local function is_equal(test, got, expected)
    return got == expected and not (test.strict and got == nil and type(got) ~= type(expected))
end

function Test:is(got, expected, ...)
    return judge(self, got == expected and (not self.strict or type(got) == type(expected)), got, expected, ...)
end

function Test:isnt(got, unexpected, message, details)
    details = details or {}
    details.got, details.unexpected = got, unexpected
    return self:ok(got ~= unexpected or self.strict and type(got) ~= type(unexpected), message, details)
end

function Test:like(got, pattern, ...)
    return judge(self, tostring(got):match(pattern) ~= nil, got, pattern, ...)
end

function Test:unlike(got, pattern, ...)
    return judge(self, tostring(got):match(pattern) == nil, got, pattern, ...)
end

-- As in Tarantool, false passes and box.NULL does not.
function Test:isnil(value, ...)
    return judge(self, not value, value, 'nil', ...)
end

for _, kind in ipairs({'boolean', 'function', 'number', 'string', 'table'}) do
    Test['is' .. kind] = function(self, value, ...)
        return judge(self, type(value) == kind, type(value), kind, ...)
    end
end

function Test:isudata(value, name, ...)
    local got = type(value) == 'userdata' and ('userdata<%s>'):format(getmetatable(value)) or type(value)
    return judge(self, type(value) == 'userdata' and getmetatable(value) == name, got, ('userdata<%s>'):format(name), ...)
end

function Test:iscdata(value, c_type, ...)
    -- Parsing a declaration is a use of the FFI, and can define types.
    assert(runtime.is_trusted, 'iscdata is not available, since the node has no script')
    local got = type(value) == 'cdata' and tostring(ffi.typeof(value)) or type(value)
    return judge(self, type(value) == 'cdata' and ffi.istype(c_type, value), got, tostring(ffi.typeof(c_type)), ...)
end

-- Gives the path of the first difference and the two values there, or nothing. `entered` has the pairs of tables being compared.
local function difference(test, got, expected, path, entered)
    if type(got) ~= 'table' or type(expected) ~= 'table' then
        local are_both_nan = got ~= got and expected ~= expected
        if are_both_nan or is_equal(test, got, expected) then
            return
        end
        return path, got, expected
    elseif entered[got] == expected then
        return
    end
    entered[got] = expected
    for _, side in ipairs({got, expected}) do
        for key in pairs(side) do
            local place, left, right = difference(test, got[key], expected[key], path .. '/' .. tostring(key), entered)
            if place then
                return place, left, right
            end
        end
    end
end

function Test:is_deeply(got, expected, message, details)
    local path, left, right = difference(self, got, expected, '/', {})
    details = details or {}
    details.path, details.strict = path, self.strict
    return judge(self, path == nil, left, right, message, details)
end

-- A subtest's outcome counts as one result of its parent.
function Test:check()
    if self.checked then
        error('check called twice', 2)
    end
    self.checked = true
    local parent, is_as_planned = self.parent, self.planned == self.total
    if parent and not is_as_planned then
        parent:fail('bad plan', {planned = self.planned, run = self.total})
    elseif parent and self.failed > 0 then
        parent:fail('failed subtests', {planned = self.planned, failed = self.failed})
    elseif parent then
        parent:ok(true, self.name)
    elseif not is_as_planned then
        self:diag('bad plan: planned %d run %d', self.planned, self.total)
    elseif self.failed > 0 then
        self:diag('failed subtest: %d', self.failed)
    end
    return is_as_planned and self.failed == 0
end

-- Gives the test, or with a body its outcome.
local function start(parent, name, body, ...)
    local test = setmetatable({
        parent = parent, name = name, level = parent and parent.level + 1 or 0, total = 0, failed = 0, planned = 0,
        trace = not parent or parent.trace, strict = parent ~= nil and parent.strict,
    }, test_mt)
    if body == nil then
        return test
    end
    test:diag('%s', name)
    body(test, ...)
    test:diag('%s: end', name)
    return test:check()
end
Test.test = start

return {
    test = function(...)
        say({level = 0}, 'TAP version 13')
        return start(nil, ...)
    end,
}
