local fun = require('fun')

local function rows(...)
    local all = {}
    fun.iter(...):each(function(...) table.insert(all, {...}) end)
    return all
end

local function is_even(number) return number % 2 == 0 end
local function is_small(number) return number < 3 end

case('sources', function()
    return rows({5, 6}), rows({a = 1}), rows('ab'), rows(''), rows({}), rows(ipairs({7, 8})), try(fun.iter, 1), try(fun.iter)
end)
case('ranges', function()
    return rows(fun.range(3)), rows(fun.range(0)), rows(fun.range(-2)), rows(fun.range(3, 1)), rows(fun.range(0, 1, 0.5)),
        rows(fun.range(1, 3, -1)), try(fun.range, 1, 2, 0)
end)
case('endless sources', function()
    return rows(fun.duplicate('a', 'b'):take(2)), rows(fun.zeros():take(1)), rows(fun.ones():take(1)),
        rows(fun.tabulate(function(n) return n, -n - 1 end):take(2)), rows(fun.rands(4, 5):take(2)), try(fun.rands, 0)
end)
case('a for loop gets the state first', function()
    local seen = {}
    for _, key, value in fun.iter({a = 1}) do table.insert(seen, {key, value}) end
    for _, value in fun.range(2):map(tostring) do table.insert(seen, value) end
    return seen, tostring((fun.range(1))), select('#', fun.range(1):unwrap())
end)
case('single items', function()
    return fun.nth(2, {4, 5}), fun.nth(3, {4, 5}), fun.range(5):nth(4), fun.head('xy'), try(fun.head, {}), try(fun.nth, 0, {1})
end)
case('slices', function()
    local five = fun.range(5)
    return rows(five:take(2)), rows(five:take(is_small)), rows(five:drop(3)), rows(five:drop(9)), rows(five:drop(is_small)),
        rows(five:tail()), rows(fun.tail({})), rows(five:take_n(0))
end)
case('split and partition', function()
    local before, after = fun.range(5):split(2)
    local even, odd = fun.partition(is_even, fun.range(5))
    return rows(before), rows(after), rows(even), rows(odd)
end)
case('searches', function()
    return fun.index('b', 'abcb'), fun.index('z', 'a'), rows(fun.indexes('b', 'abcb')), rows(fun.grep('^a', {'ab', 'ba'}))
end)
case('folds', function()
    local four = fun.range(4)
    return four:sum(), four:product(), four:length(), four:reduce(fun.op.sub, 0), fun.sum({}), fun.foldl(fun.op.concat, '', 'abc')
end)
case('extremes', function()
    local function longer(a, b) return #a >= #b and a or b end
    return fun.min({3, 1, 2}), fun.max({'a', 'c', 'b'}), fun.max_by(longer, {'a', 'ccc', 'bb'}), try(fun.min, {}), try(fun.max, {})
end)
case('predicates', function()
    return fun.all(is_even, {2, 4}), fun.all(is_even, {2, 3}), fun.all(is_even, {}), fun.any(is_even, {1, 2}), fun.any(is_even, {1}),
        fun.any(is_even, {}), fun.is_null({}), fun.is_null({1}), fun.is_prefix_of({1}, {1, 2}), fun.is_prefix_of({2}, {1, 2})
end)
case('tables and maps', function()
    return fun.iter({a = 1, b = 2}):map(function(key, value) return value, key end):tomap(), fun.totable({true, false, true}),
        fun.zip({'a', 'b'}, fun.range(9)):tomap(), fun.iter({a = 1, b = 2}):filter(function(_, value) return value > 1 end):tomap()
end)
case('compositions', function()
    return rows(fun.enumerate('ab')), rows(fun.intersperse(0, {1, 2})), rows(fun.cycle({1, 2}):take(5)), rows(fun.zip()),
        rows(fun.chain({1}, {}, 'a', fun.range(2))), rows(fun.chain()), fun.chain({a = 1}, {a = 2, b = 3}):tomap()
end)
case('an iterator runs twice', function()
    local iterator = fun.range(9):filter(is_even):enumerate():take(2)
    return rows(iterator), rows(iterator)
end)
case('a filter skips many items', function()
    return fun.range(1e5):filter(function(number) return number == 1e5 end):totable()
end)
case('operators', function()
    local op = fun.operator
    return op.floordiv(-7, 2), op.intdiv(-7, 2), op.truediv(7, 2), op.neq(1), op.len('ab'), op.lor(false, 1), op.truth(0), op.ne(1, 2)
end)
case('globals', function()
    fun()
    return rawget(_G, 'take_while') == fun.take_while
end)
