local varbinary = release >= 3 and require('varbinary')
local msgpack = require('msgpack')

case3('it holds bytes', function() return tostring(varbinary.new('a\0\255')), #varbinary.new('abc'), #varbinary.new() end)
case3('it equals its string', function() return varbinary.new('a') == 'a', varbinary.new('a') == varbinary.new('b') end)
case3('it is made of a pointer', function() return varbinary.new(require('ffi').cast('const char *', 'abc'), 2), try(varbinary.new, 1) end)
case3('it is binary in MessagePack', function() return msgpack.encode(varbinary.new('a')), varbinary.is((msgpack.decode('\196\1a'))) end)
