# frozen_string_literal: true

module OncevmRunner
  # The job's gems, required before the snapshot.
  module Gems
    LONGEST_SECONDS = 300

    class << self
      def preload(names)
        @environment = ENV.to_h
        @variables = names.flat_map do |name|
          variables = trial(name)
          require name if variables
          variables || []
        rescue Exception
          # The program's own `require` will report it.
          []
        end.uniq
      end

      # Whether requiring them would have gone the same way for this job.
      def suit?(env, source_file)
        return true if @variables.nil? || @variables.empty?
        return false if env && @variables.any? { |name| env[name] != @environment[name] }

        # A program may set a variable before its `require`.
        source = File.binread(source_file)
        !source.include?("ENV") || @variables.none? { |name| source.include?(name.b) }
      end

      # Requires it in a child first, since that can crash, hang or print.
      def trial(name)
        reader, writer = IO.pipe
        child = fork do
          writer.write(Encoder.encode(observe(name)))
        ensure
          exit!(0)
        end
        writer.close
        Process.kill(:KILL, child) unless reader.wait_readable(LONGEST_SECONDS)
        Decoder.decode(reader.read).tap { Process.wait(child) }
      ensure
        reader.close
      end

      # Returns the variables that it reads, or nil if a program could tell that it came early.
      def observe(name)
        STDIN.reopen(File::NULL)
        STDOUT.reopen(log = "#{File.dirname(RESULT)}/trial", "w")
        STDERR.reopen(STDOUT)
        File.unlink(log)
        variables = []
        %i[[] fetch key? include? has_key?].each do |method|
          real = ENV.method(method)
          ENV.define_singleton_method(method) do |key, *rest, &block|
            real.call((variables << key.to_s).last, *rest, &block)
          end
        end
        before = state
        require name
        variables.uniq if state == before && STDOUT.flush.stat.zero? && memory_to_spare?
      end

      # A generator of its own would give every clone the same numbers.
      def state
        GC.start
        [Thread.list, ENV.to_h, Dir.pwd, $stdout, $stderr, ObjectSpace.each_object(Random).count]
      end

      def memory_to_spare?
        sizes = File.read("/proc/meminfo").scan(/^(\w+):\s+(\d+)/).to_h
        sizes["MemAvailable"].to_i > sizes["MemTotal"].to_i / 2
      end
    end
  end
end
