-- The module fun, with the API of luafun.
--
-- An iterator is a triple, and `gen(param, state)` gives the next state and the values, or nil at the end. No state is
-- changed in place here, so an iterator can be run again if its source can.

local _, import = ...
local globals = import('runtime').globals

local fun, Iterator = {}, {}
local iterator_mt = {
    __index = Iterator,
    __call = function(self, param, state) return self.gen(param, state) end,
    __tostring = function() return '<generator>' end,
}

local function wrap(gen, param, state)
    return setmetatable({gen = gen, param = param, state = state}, iterator_mt), param, state
end
fun.wrap = wrap

function Iterator:unwrap()
    return self.gen, self.param, self.state
end

local function pack(...)
    return {n = select('#', ...), ...}
end

-- Sources

local function next_nothing()
    return nil
end

local function next_pair(map, last)
    local key, value = next(map, last)
    return key, key, value
end

local function next_character(text, last)
    if last >= #text then
        return nil
    end
    return last + 1, text:sub(last + 1, last + 1)
end

local function triple_of(source, param, state)
    assert(source ~= nil, 'invalid iterator')
    local kind, metatable = type(source), getmetatable(source)
    if metatable == iterator_mt then
        return source.gen, source.param, source.state
    elseif kind == 'function' then
        return source, param, state
    elseif kind == 'string' then
        return next_character, source, 0
    elseif kind ~= 'table' then
        error(('object %s of type "%s" is not iterable'):format(tostring(source), kind), 0)
    end
    local own = type(metatable) == 'table' and (metatable.__ipairs or metatable.__pairs)
    if own then
        return own(source)
    elseif #source > 0 then
        return ipairs(source)
    end
    return next_pair, source, nil
end

function fun.iter(source, param, state)
    return wrap(triple_of(source, param, state))
end

local function next_in_range(range, last)
    local number = last + range.step
    if range.step > 0 and number > range.stop or range.step < 0 and number < range.stop then
        return nil
    end
    return number, number
end

function fun.range(start, stop, step)
    if stop == nil and step == nil then
        if start == 0 then
            return wrap(next_nothing)
        end
        start, stop = start > 0 and 1 or -1, start
    end
    step = step or start <= stop and 1 or -1
    assert(type(start) == 'number', 'start must be a number')
    assert(type(stop) == 'number', 'stop must be a number')
    assert(type(step) == 'number', 'step must be a number')
    assert(step ~= 0, 'step must not be zero')
    return wrap(next_in_range, {stop = stop, step = step}, start - step)
end

local function next_result(produce, count)
    return count + 1, produce(count)
end

function fun.tabulate(produce)
    assert(type(produce) == 'function')
    return wrap(next_result, produce, 0)
end

function fun.duplicate(...)
    local values = pack(...)
    return fun.tabulate(function() return unpack(values, 1, math.max(values.n, 1)) end)
end
fun.replicate, fun.xrepeat = fun.duplicate, fun.duplicate

function fun.zeros() return fun.duplicate(0) end
function fun.ones() return fun.duplicate(1) end

function fun.rands(low, limit)
    if low == nil and limit == nil then
        return fun.tabulate(function() return math.random() end)
    end
    assert(type(low) == 'number', 'invalid first arg to rands')
    if limit == nil then
        low, limit = 0, low
    end
    assert(type(limit) == 'number', 'invalid second arg to rands')
    assert(low < limit, 'empty interval')
    return fun.tabulate(function() return math.random(low, limit - 1) end)
end

-- Each of these three tables has operations that take so many arguments, and then a triple.
local with_none, with_one, with_two = {}, {}, {}

-- Slices

local function values_of(state, ...)
    if state == nil then
        return nil
    end
    return ...
end

-- Gives the state after `count` steps, and whether there were so many.
local function advance(count, gen, param, state)
    for _ = 1, count do
        state = gen(param, state)
        if state == nil then
            return nil, false
        end
    end
    return state, true
end

function with_one.nth(position, gen, param, state)
    assert(position > 0, 'invalid first argument to nth')
    local before, is_reached = advance(position - 1, gen, param, state)
    if not is_reached then
        return nil
    end
    return values_of(gen(param, before))
end

local function first_values(state, ...)
    assert(state ~= nil, 'head: iterator is empty')
    return ...
end

function with_none.head(gen, param, state)
    return first_values(gen(param, state))
end

function with_one.drop_n(count, gen, param, state)
    assert(count >= 0, 'invalid first argument to drop_n')
    local after, is_reached = advance(count, gen, param, state)
    return wrap(is_reached and gen or next_nothing, param, after)
end

function with_none.tail(gen, param, state)
    return with_one.drop_n(1, gen, param, state)
end

-- Puts a count beside the source's state.
local function counted(count, state, ...)
    if state == nil then
        return nil
    end
    return {count, state}, ...
end

local function next_taken(stage, state)
    if state[1] >= stage.count then
        return nil
    end
    return counted(state[1] + 1, stage.gen(stage.param, state[2]))
end

function with_one.take_n(count, gen, param, state)
    assert(count >= 0, 'invalid first argument to take_n')
    return wrap(next_taken, {count = count, gen = gen, param = param}, {0, state})
end

local function if_accepted(accepts, state, ...)
    if state == nil or not accepts(...) then
        return nil
    end
    return state, ...
end

local function next_while(stage, state)
    return if_accepted(stage.accepts, stage.gen(stage.param, state))
end

function with_one.take_while(accepts, gen, param, state)
    assert(type(accepts) == 'function', 'invalid first argument to take_while')
    return wrap(next_while, {accepts = accepts, gen = gen, param = param}, state)
end

-- Gives the next state, and what `work` makes of the values.
local function applied(work, state, ...)
    if state == nil then
        return nil
    end
    return state, work(...)
end

local START = {}

local function next_resumed(stage, state)
    if rawequal(state, START) then
        return unpack(stage.first, 1, stage.first.n)
    end
    return stage.gen(stage.param, state)
end

-- The first item that stays is kept aside, since a source such as an index cannot step back to it.
function with_one.drop_while(accepts, gen, param, state)
    assert(type(accepts) == 'function', 'invalid first argument to drop_while')
    local item = pack(gen(param, state))
    while item[1] ~= nil and accepts(unpack(item, 2, item.n)) do
        item = pack(gen(param, item[1]))
    end
    return wrap(next_resumed, {first = item, gen = gen, param = param}, START)
end

function with_one.take(bound, ...)
    return (type(bound) == 'number' and with_one.take_n or with_one.take_while)(bound, ...)
end

function with_one.drop(bound, ...)
    return (type(bound) == 'number' and with_one.drop_n or with_one.drop_while)(bound, ...)
end

function with_one.split(bound, ...)
    return with_one.take(bound, ...), with_one.drop(bound, ...)
end

-- Filters and transformations

local function skip_refused(stage, state, ...)
    if state == nil then
        return nil
    elseif stage.accepts(...) then
        return state, ...
    end
    return skip_refused(stage, stage.gen(stage.param, state))
end

local function next_accepted(stage, state)
    return skip_refused(stage, stage.gen(stage.param, state))
end

function with_one.filter(accepts, gen, param, state)
    return wrap(next_accepted, {accepts = accepts, gen = gen, param = param}, state)
end

function with_one.grep(pattern, ...)
    if type(pattern) ~= 'string' then
        return with_one.filter(pattern, ...)
    end
    return with_one.filter(function(text) return string.find(text, pattern) end, ...)
end

function with_one.partition(accepts, ...)
    return with_one.filter(accepts, ...), with_one.filter(function(...) return not accepts(...) end, ...)
end

local function next_mapped(stage, state)
    return applied(stage.work, stage.gen(stage.param, state))
end

function with_one.map(work, gen, param, state)
    return wrap(next_mapped, {work = work, gen = gen, param = param}, state)
end

local function numbered(number, state, ...)
    return counted(number, state, number, ...)
end

local function next_numbered(stage, state)
    return numbered(state[1] + 1, stage.gen(stage.param, state[2]))
end

function with_none.enumerate(gen, param, state)
    return wrap(next_numbered, {gen = gen, param = param}, {0, state})
end

function with_one.indexes(wanted, ...)
    local matches = with_none.enumerate(...):filter(function(_, value) return value == wanted end)
    return matches:map(function(number) return number end)
end

function with_one.index(wanted, ...)
    return with_one.indexes(wanted, ...):nth(1)
end

local function next_interspersed(stage, state)
    local count = state[1] + 1
    if count % 2 == 0 then
        return {count, state[2]}, stage.separator
    end
    return counted(count, stage.gen(stage.param, state[2]))
end

function with_one.intersperse(separator, gen, param, state)
    return wrap(next_interspersed, {separator = separator, gen = gen, param = param}, {0, state})
end

local function restarted_at_end(stage, state, ...)
    if state == nil then
        return stage.gen(stage.param, stage.start)
    end
    return state, ...
end

local function next_in_cycle(stage, state)
    return restarted_at_end(stage, stage.gen(stage.param, state))
end

function with_none.cycle(gen, param, state)
    return wrap(next_in_cycle, {gen = gen, param = param, start = state}, state)
end

-- Several sources

-- A call that is the last argument leaves its param and its state there too, and those are no sources.
local function sources_of(...)
    local given, sources = pack(...), {}
    local last = given[given.n - 2]
    local has_triple = getmetatable(last) == iterator_mt and last.param == given[given.n - 1] and last.state == given[given.n]
    for position = 1, has_triple and given.n - 2 or given.n do
        sources[position] = fun.iter(given[position])
    end
    return sources
end

local function next_zipped(sources, states)
    local next_states, values = {}, {}
    for position, source in ipairs(sources) do
        next_states[position], values[position] = source.gen(source.param, states[position])
        if next_states[position] == nil then
            return nil
        end
    end
    return next_states, unpack(values, 1, #sources)
end

function fun.zip(...)
    local sources, states = sources_of(...), {}
    for position, source in ipairs(sources) do
        states[position] = source.state
    end
    return wrap(#sources > 0 and next_zipped or next_nothing, sources, states)
end

local function continued_at_end(sources, position, state, ...)
    local following = sources[position + 1]
    if state == nil and following then
        return continued_at_end(sources, position + 1, following.gen(following.param, following.state))
    end
    return counted(position, state, ...)
end

local function next_in_chain(sources, state)
    local source = sources[state[1]]
    return continued_at_end(sources, state[1], source.gen(source.param, state[2]))
end

function fun.chain(...)
    local sources = sources_of(...)
    if #sources == 0 then
        return wrap(next_nothing)
    end
    return wrap(next_in_chain, sources, {1, sources[1].state})
end
Iterator.zip, Iterator.chain = fun.zip, fun.chain

-- Reductions

function with_one.each(work, gen, param, state)
    repeat
        state = applied(work, gen(param, state))
    until state == nil
end

local function folded(combine, total, state, ...)
    if state == nil then
        return nil, total
    end
    return state, combine(total, ...)
end

function with_two.foldl(combine, total, gen, param, state)
    repeat
        state, total = folded(combine, total, gen(param, state))
    until state == nil
    return total
end

function with_none.length(gen, param, state)
    local count = 0
    for _ in gen, param, state do
        count = count + 1
    end
    return count
end

function with_none.is_null(gen, param, state)
    return gen(param, state) == nil
end

function fun.is_prefix_of(prefix, whole)
    local gen, param, state = triple_of(whole)
    for _, wanted in triple_of(prefix) do
        local value
        state, value = gen(param, state)
        if state == nil or value ~= wanted then
            return false
        end
    end
    return true
end
Iterator.is_prefix_of = fun.is_prefix_of

function with_one.all(accepts, gen, param, state)
    local verdict
    repeat
        state, verdict = applied(accepts, gen(param, state))
    until state == nil or not verdict
    return state == nil
end

function with_one.any(accepts, gen, param, state)
    local verdict
    repeat
        state, verdict = applied(accepts, gen(param, state))
    until state == nil or verdict
    return not not verdict
end

function with_none.totable(gen, param, state)
    local list = {}
    for _, value in gen, param, state do
        list[#list + 1] = value
    end
    return list
end

function with_none.tomap(gen, param, state)
    local map = {}
    for _, key, value in gen, param, state do
        map[key] = value
    end
    return map
end

local operator = {
    lt = function(a, b) return a < b end,
    le = function(a, b) return a <= b end,
    eq = function(a, b) return a == b end,
    ne = function(a, b) return a ~= b end,
    ge = function(a, b) return a >= b end,
    gt = function(a, b) return a > b end,
    add = function(a, b) return a + b end,
    sub = function(a, b) return a - b end,
    mul = function(a, b) return a * b end,
    div = function(a, b) return a / b end,
    mod = function(a, b) return a % b end,
    pow = function(a, b) return a ^ b end,
    unm = function(a) return -a end,
    floordiv = function(a, b) return math.floor(a / b) end,
    intdiv = function(a, b) return (math.modf(a / b)) end,
    concat = function(a, b) return a .. b end,
    len = function(a) return #a end,
    land = function(a, b) return a and b end,
    lor = function(a, b) return a or b end,
    lnot = function(a) return not a end,
    truth = function(a) return not not a end,
}
-- In luafun, `neq` is the negation of a number.
operator.neq, operator.truediv, operator.length = operator.unm, operator.div, operator.len
fun.operator, fun.op, Iterator.operator, Iterator.op = operator, operator, operator, operator

function with_none.sum(...) return with_two.foldl(operator.add, 0, ...) end
function with_none.product(...) return with_two.foldl(operator.mul, 1, ...) end

-- `choose` gives the better of two values.
local function best(name, choose, gen, param, start)
    local first, chosen = gen(param, start)
    assert(first ~= nil, name .. ': iterator is empty')
    for _, value in gen, param, first do
        chosen = choose(chosen, value)
    end
    return chosen
end

function with_one.min_by(choose, ...) return best('min', choose, ...) end
function with_one.max_by(choose, ...) return best('max', choose, ...) end
function with_none.min(...) return best('min', function(a, b) return b < a and b or a end, ...) end
function with_none.max(...) return best('max', function(a, b) return b > a and b or a end, ...) end

-- Each operation is a function that takes its source last, and a method.

for name, operation in pairs(with_none) do
    fun[name] = function(source, param, state) return operation(triple_of(source, param, state)) end
    Iterator[name] = function(self) return operation(self.gen, self.param, self.state) end
end
for name, operation in pairs(with_one) do
    fun[name] = function(a, source, param, state) return operation(a, triple_of(source, param, state)) end
    Iterator[name] = function(self, a) return operation(a, self.gen, self.param, self.state) end
end
for name, operation in pairs(with_two) do
    fun[name] = function(a, b, source, param, state) return operation(a, b, triple_of(source, param, state)) end
    Iterator[name] = function(self, a, b) return operation(a, b, self.gen, self.param, self.state) end
end

for alias, name in pairs({
    for_each = 'each', foreach = 'each', car = 'head', cdr = 'tail', split_at = 'split', span = 'split',
    index_of = 'index', elem_index = 'index', indices = 'indexes', elem_indexes = 'indexes', elem_indices = 'indexes',
    remove_if = 'filter', reduce = 'foldl', every = 'all', some = 'any',
    minimum = 'min', maximum = 'max', minimum_by = 'min_by', maximum_by = 'max_by',
}) do
    fun[alias], Iterator[alias] = fun[name], Iterator[name]
end

-- Calling the module makes its functions globals. One that exists already stays, unless `overrides` is true.
return setmetatable(fun, {
    __call = function(_, overrides)
        for name, member in pairs(fun) do
            if overrides or rawget(globals, name) == nil then
                rawset(globals, name, member)
            end
        end
    end,
})
