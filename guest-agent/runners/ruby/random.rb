# frozen_string_literal: true

# Gives each copy of a sandbox its own random numbers, unless the program chose a seed.
module OncevmRandom
  INITIALIZE = Random.instance_method(:initialize)

  # Records the generators that were made without a seed.
  module Generator
    def initialize(*seed)
      super
      Seeds.record_unseeded(self) if seed.empty? && Ractor.current == Ractor.main
    end
  end

  # Records the seed of the default generator, for `Random.srand` and `Kernel.srand`.
  module Srand
    def srand(*seed) = super.tap { Seeds.record_srand(seed) }
  end

  # The same for `srand`.
  module PrivateSrand
    private

    def srand(*seed) = super.tap { Seeds.record_srand(seed) }
  end

  # Knows which seeds the program chose, and replaces the others.
  module Seeds
    class << self
      def install(native)
        @unseeded = ObjectSpace::WeakMap.new
        Random.prepend(Generator)
        [Random, Kernel].each { |owner| owner.singleton_class.prepend(Srand) }
        Kernel.prepend(PrivateSrand)
        native.on_copy { renew }
      end

      def record_unseeded(generator)
        @unseeded[generator] = generator
      end

      def record_srand(seed)
        @chosen = seed.empty? ? nil : Random.seed if Ractor.current == Ractor.main
      end

      # A forked child has another seed than the one that its parent chose.
      def renew
        Random.srand unless @chosen == Random.seed
        @unseeded.values.reject(&:frozen?).each { |generator| INITIALIZE.bind_call(generator) }
      end
    end
  end
end
