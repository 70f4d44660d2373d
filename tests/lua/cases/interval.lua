local datetime = release >= 3 and require('datetime')
local msgpack = require('msgpack')
local new = datetime and datetime.interval.new

case3('text', function() return new(), new({year = -1, month = 2, week = 3, day = 4, hour = 5, min = 6, sec = 7}), new({msec = 1500}) end)
case3('fields', function() return new({day = 3e9, adjust = 'last'}):totable(), new({msec = 5}).usec, new({sec = 3e14}).sec end)
case3('bad fields', function() return try(new, {year = 1e8}), try(new, {msec = 3000}), try(new, {day = 1.5}), try(new, 1) end)
case3('arithmetic', function() return new({day = 1}) + new({day = 2}), new({day = 1}) - {hour = 1}, new({day = 1}) + datetime.new() end)
case3('overflow', function() return new({year = 1e7}) + new({year = 1e7}) end)
case3('comparison', function() return new({day = 1}) == new({hour = 24}), new({day = 1}) > new({hour = 25}), new() == new() end)
case3('encoding', function() return msgpack.encode(new({day = 1, sec = -1})):hex(), msgpack.encode(new({adjust = 'excess'})):hex() end)
