-- A role for Tarantool 3's file.

return {
    validate = function(settings)
        assert(type(settings.greeting) == 'string', 'greeting must be text')
    end,
    apply = function(settings)
        rawset(_G, 'greet', function() return settings.greeting .. ' from ' .. box.info.name end)
    end,
    stop = function()
        rawset(_G, 'greet', nil)
    end,
}
