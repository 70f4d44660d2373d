local tap = require('tap')

-- Gives what a test prints and what it returns. The YAML that explains a failure is left out, since its keys have no order.
local function output_of(body)
    local write, pieces = io.write, {}
    rawset(io, 'write', function(...) table.insert(pieces, table.concat({...})) end)
    local outcome = try(function() return body(tap.test('top')) end)
    rawset(io, 'write', write)
    return table.concat(pieces):gsub(' *%-%-%-\n.-%.%.%.\n', ''), outcome
end

local function tap_case(register, name, body)
    register(name, function() return output_of(body) end)
end

tap_case(case, 'a test that passes', function(test)
    test:plan(3)
    test:diag('%d things', 3)
    return test:ok(1, 'first'), test:is('a', 'a', 'second'), test:skip('third'), test:check()
end)
tap_case(case, 'a test that fails', function(test)
    test:plan(2)
    return test:ok(nil, 'first'), test:fail('second', {why = 'so'}), test:check()
end)
tap_case(case, 'a bad plan', function(test)
    test:plan(2)
    return test:ok(true), test:check(), (pcall(test.check, test))
end)
tap_case(case, 'comparisons', function(test)
    return test:is(1, 1LL, 'a'), test:isnt(1, 2, 'b'), test:isnt(1, 1, 'c'), test:like('abc', '^a', 'd'), test:unlike('abc', 'b', 'e')
end)
tap_case(case, 'types', function(test)
    return test:isnil(nil, 'a'), test:isnil(box.NULL, 'b'), test:isnil(false, 'c'), test:isstring(1, 'd'), test:isnumber(1, 'e'),
        test:istable({}, 'f'), test:isboolean(false, 'g'), test:iscdata(1LL, 'int64_t', 'h'), test:iscdata(1, 'int', 'i')
end)
tap_case(case, 'deep comparisons', function(test)
    return test:is_deeply({1, {a = 2}}, {1, {a = 2}}, 'a'), test:is_deeply({1}, {1, 2}, 'b'), test:is_deeply({1, 2}, {1}, 'c'),
        test:is_deeply({false}, {}, 'd'), test:is_deeply(1, 1, 'e'), test:is_deeply({0 / 0}, {0 / 0}, 'f')
end)
tap_case(case, 'a strict test tells NULL from nil', function(test)
    local function compare()
        return {
            test:is(nil, box.NULL, 'a'), test:isnt(nil, box.NULL, 'b'), test:is_deeply({a = box.NULL}, {}, 'c'),
            test:is_deeply({}, {a = box.NULL}, 'd'), test:is(1, 1LL, 'e'), test:is_deeply({1}, {1LL}, 'f'), test:isnil(box.NULL, 'g'),
        }
    end
    local lenient = compare()
    test.strict = true
    return lenient, compare()
end)
tap_case(case, 'subtests', function(test)
    test:plan(3)
    local function body(subtest, planned, verdict)
        subtest:plan(planned)
        subtest:ok(verdict, 'inner')
    end
    return test:test('good', body, 1, true), test:test('bad', body, 1, false), test:test('short', body, 2, true), test:check()
end)
